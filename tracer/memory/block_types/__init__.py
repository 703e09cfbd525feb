"""Tells what a block is from what it holds. Each pattern has a file."""
