"""The test report: `evidence` gathers outcomes, `groups` and `verdict` judge them, and `page` shows them."""
