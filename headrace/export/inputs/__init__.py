"""The samples that calibrate and verify an export."""
