"""An ELF file: its segments, symbols, call frame information and source lines."""
