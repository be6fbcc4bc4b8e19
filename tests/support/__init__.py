"""What end-to-end tests stand on: a fake GPU driver, test hosts, and programs run on them."""
