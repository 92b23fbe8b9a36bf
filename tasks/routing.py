from typing import Literal

Policy = Literal["cache_aware", "least_loaded", "power_of_two", "round_robin", "random", "blur"]
