"""The `spin` investigation: threads that burn CPU and get nowhere."""
