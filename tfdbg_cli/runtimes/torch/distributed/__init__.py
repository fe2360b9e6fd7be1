"""What torch.distributed is doing, read from another thread. Start with `collectives.py`; `store.py` joins machines."""
