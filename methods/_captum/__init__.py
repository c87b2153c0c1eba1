"""Running Captum's methods, and the rules that extend them."""
