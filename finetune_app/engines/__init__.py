"""single, ddp, fsdp1 and fsdp2 behind one interface. Nothing outside knows which one runs."""
