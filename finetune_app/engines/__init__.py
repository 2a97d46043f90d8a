"""single, ddp, fsdp1 and fsdp2 behind one interface. Outside, an engine is only a name to log."""
