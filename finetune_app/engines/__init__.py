"""single, ddp, fsdp1 and fsdp2 behind one interface. Outside, an engine is only a name to log.

engine.py          the interface that training uses
strategy.py        chooses the engine and the FSDP units, and wraps the network
trainable.py       `set_trainable`, which thaws a wrapped model
torch_private.py   the repairs behind it, and the other private names of FSDP and DDP
shards.py          a rank's parameters and buffers, in one form for all engines
gathering.py       cuts FSDP's all-gather traffic
"""
