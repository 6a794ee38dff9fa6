package preflight

import (
	"fmt"
	"strings"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/stockagents"
)

// describeSettings lists what decides which routers and networks this host serves.
func describeSettings(loaded *config.Config) (results []Result) {
	for _, role := range loaded.Roles {
		files := "no file"
		if len(loaded.Files[role]) > 0 {
			files = strings.Join(loaded.Files[role], ", ")
		}
		results = append(results, Result{Passed, "role", string(role), "reads " + files})
		for _, value := range loaded.Identity(role) {
			results = append(results, Result{Passed, "role", string(role), fmt.Sprintf("%s = %s", value.Setting, value)})
		}
	}
	return results
}

// compareWithStock finds the settings that a running stock agent has from a place that netagent does not read.
func compareWithStock(loaded *config.Config) (results []Result) {
	for _, agent := range stockagents.Find(loaded.Roles...) {
		var differences []config.Difference
		request, err := agent.Request()
		if err == nil {
			differences, err = loaded.CompareWithStock(request)
		}
		program := agent.Role.Program()
		if err != nil {
			results = append(results, Result{Failed, "stock", program, "its settings cannot be compared with netagent's: " + err.Error()})
		} else if len(differences) == 0 {
			results = append(results, Result{Passed, "stock", program, fmt.Sprintf("process %d has the same settings", agent.PID)})
		}
		for _, difference := range differences {
			results = append(results, Result{failedIf(difference.Harmful), "stock", program, fmt.Sprintf(
				"%s differs: the stock agent has it %s, and netagent %s. Give netagent the same files",
				difference.Ours.Setting, as(difference.Theirs), as(difference.Ours))})
		}
	}
	return results
}

func as(value config.Value) string {
	if value.Text == "" {
		return value.String()
	}
	return "as " + value.String()
}
