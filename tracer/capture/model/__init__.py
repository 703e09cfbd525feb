"""Plain data, with enums in place of English. `render` has the words."""
