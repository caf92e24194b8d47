"""What `idbal compare` shows: the table, the HTML page and the plot. Nothing here imports torch."""

#: Near the start of every file that `compare` writes, and the only sign that it may be overwritten.
SIGNATURE = "Written by idbal compare"
