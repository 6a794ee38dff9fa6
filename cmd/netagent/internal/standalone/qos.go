package standalone

import "netagent/pkg/neutron"

type qosPolicyEntry struct {
	entry
	policy neutron.QoSPolicy
}

func readQoSPolicy(o object) qosPolicyEntry {
	e := qosPolicyEntry{entry: readEntry(o)}
	limits := map[string]*neutron.BandwidthLimit{"ingress": &e.policy.Ingress, "egress": &e.policy.Egress}
	directions := objects(o, "bandwidth_limit_rules", "a bandwidth limit rule", "direction max_kbps max_burst_kbps", func(o object) located[string] {
		direction := optional(o, "direction", parseChoice("ingress", "egress")).or("egress")
		limit := neutron.BandwidthLimit{
			MaxKbps: required(o, "max_kbps", parseKilobits).value, MaxBurstKbit: optional(o, "max_burst_kbps", parseKilobits).value,
		}
		if o.fault == nil {
			*limits[direction] = limit
		}
		return located[string]{direction, o.line}
	})
	distinct(o.checker, "direction", directions)
	return e
}

func (b *builder) addQoSPolicy(e qosPolicyEntry) {
	e.policy.ID = b.qosPolicies.add(b, e.entry, "", &e.policy).id
}

func (b *builder) qosPolicy(reference located[string]) *neutron.QoSPolicy {
	if !reference.set() {
		return nil
	}
	return b.qosPolicies.find(b.checker, reference)
}

// limitBy gives the router a policy, which may be nil, and returns its id.
func (r *router) limitBy(policy *neutron.QoSPolicy) neutron.ID {
	if policy == nil {
		return ""
	}
	r.objects[policy.ID] = *policy
	return policy.ID
}
