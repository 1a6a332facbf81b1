"""The error budget, which holds the bound on changed answers whatever the traffic is."""
