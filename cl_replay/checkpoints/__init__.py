"""What a run stores, and whether another run may go on from it."""
