//! The D-Bus client for systemd, unit names and unit text.
