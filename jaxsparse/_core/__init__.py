"""Trees and names, options, filters, layouts, schedules, sharding, and XLA workarounds."""
