"""Single MoE layers, as training libraries save them.

`reading` turns their files into one folder, `settings` adds what the weights cannot tell, and `gates` route.
"""
