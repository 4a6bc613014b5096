"""Small tools that every layer uses: devices, files, hashes, limits, presets and seeds."""
