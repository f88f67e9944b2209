"""[validation], for fits and trained models alike: discrimination, calibration, use, and a new site."""
