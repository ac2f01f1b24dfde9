"""Files, the terminal, pictures and devices. Nothing here knows of detectors or data sets."""
