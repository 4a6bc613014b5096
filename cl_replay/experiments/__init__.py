"""Many runs: sweeps, and the statistics over them."""
