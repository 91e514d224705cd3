"""Several models in one process: their lifecycle, their memory and their time on the device."""
