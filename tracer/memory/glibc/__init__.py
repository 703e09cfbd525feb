"""The layout of glibc's heap and of its threads' stacks, read from a process image."""
