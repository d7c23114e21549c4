"""What happens where torch's private APIs are missing or differ."""
