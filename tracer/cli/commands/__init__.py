"""One file for each command, with a click command of the file's name. `main` finds them."""
