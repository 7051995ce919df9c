import re

WEATHER = {"sun", "sunny", "rain", "snow", "wind", "storm", "cloud", "clouds", "sky", "cold", "warm", "hot", "weather"}


def weather(prompts, completions, **columns):
    """How many different words of weather each completion has. Repeating one earns nothing."""
    return [len(WEATHER.intersection(re.findall(r"[a-z]+", text.lower()))) for text in completions]
