"""Windows from rows that are read and tokenized as training goes: shards, buffers, chunks, feeds and their mix."""
