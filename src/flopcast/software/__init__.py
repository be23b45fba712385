"""One profile per training stack: what it fuses, overlaps, keeps and can launch."""
