"""What depends on the processor. Other packages import only `arch.cpu` and `arch.code`."""
