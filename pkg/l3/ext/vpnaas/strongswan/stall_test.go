package strongswan

import (
	"testing"
	"time"

	"netagent/pkg/neutron"
)

func TestOnlyAnHARouterThatCanRedialGivesUpEarly(t *testing.T) {
	const id = "00000000-0000-4000-8000-000000000001"
	for _, c := range []struct {
		what                       string
		ha, responseOnly, answered bool
		ends                       int
	}{
		{"an HA router", true, false, false, 1},
		{"a legacy router", false, false, false, 0},
		{"an end that only responds", true, true, false, 0},
		{"two requests with an answer between", true, false, true, 0},
	} {
		d, began := &Daemon{HA: c.ha}, time.Now()
		wanted := configuration{connections: map[neutron.ID]neutron.SiteConnection{id: {ResponseOnly: c.responseOnly}}}
		asking := []named[ikeSA]{{item: ikeSA{ID: "1", Active: []string{"IKE_DPD"}, Children: map[string]childSA{"": {Name: id + "_0"}}}}}
		early := append(d.stallSteps(wanted, asking, began), d.stallSteps(wanted, asking, began.Add(stallInterval))...)
		if c.answered {
			d.stallSteps(wanted, nil, began.Add(2*stallInterval))
		}
		if late := d.stallSteps(wanted, asking, began.Add(stallLimit)); len(early) > 0 || len(late) != c.ends {
			t.Errorf("%s ends %d SAs early, and %d at the limit", c.what, len(early), len(late))
		}
	}
}
