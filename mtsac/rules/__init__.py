"""The built-in gradient rules, each written on `mtsac.GradientRule` as a user's would be."""
