package bugreport

import "testing"

func TestAWordIsHiddenOnlyWhereItIsACredential(t *testing.T) {
	hide := hiderOf([]string{"neutron", "", "1234", "s3cr3t-value"})
	for line, want := range map[string]string{
		"neutron-server at process 1234":      "neutron-server at process 1234",
		"rabbit://agent:neutron@broker fails": "rabbit://agent:***@broker fails",
		"password = neutron":                  "password =***",
		"it says s3cr3t-value":                "it says ***",
	} {
		if got := hide(line); got != want {
			t.Errorf("%q has become %q, want %q", line, got, want)
		}
	}
}
