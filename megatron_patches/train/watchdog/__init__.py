"""End all ranks at once when one dies or stalls, and say which one it was.

    rank (rank_side.py) -- its monitor (monitor.py) -- the hub (hub.py), a thread of rank 0's monitor

A rank that waits in NCCL for a dead one hangs until the collective timeout. A thread cannot watch for that
reliably: it stops with its process, needs the GIL, and shares its sockets with every forked worker. So each
rank starts a small process, which imports only the standard library. Nothing may be imported here.
"""
