package preflight

import (
	"errors"
	"testing"
)

func TestADeadBrokerNodeFailsOnlyIfNoneAnswers(t *testing.T) {
	down := errors.New("connection refused")
	for other, want := range map[error]Verdict{nil: Warned, down: Failed} {
		results, reached := loginResults(map[string]error{"a:5672": down, "b:5672": other})
		if results[0].Verdict != want || reached != (other == nil) {
			t.Errorf("with %v from the other node: %+v, reached: %v", other, results, reached)
		}
	}
}
