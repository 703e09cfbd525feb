"""An ELF file: unwind rows, symbols, source lines and probe sites."""
