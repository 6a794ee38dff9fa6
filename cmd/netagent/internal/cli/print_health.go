package cli

import "netagent/pkg/inspect"

func printHealth(p *page, checks []inspect.Check) {
	table(p, checks, []string{"HEALTH", "STATE", "DETAIL"}, func(check inspect.Check) []string {
		state := "FAILING"
		if check.OK {
			state = "ok"
		} else if check.OneTenants() {
			state = "warning"
		}
		return []string{string(check.Kind), state, check.Text}
	})
}
