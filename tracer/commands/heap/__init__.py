"""`heap`: what a process holds now, who keeps it, and what is lost."""
