"""What `counterfoil serve` offers when there is no config."""

SOURCE = "counterfoil-example"
