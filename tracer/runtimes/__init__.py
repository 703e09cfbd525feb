"""Language runtimes that manage a heap of their own."""
