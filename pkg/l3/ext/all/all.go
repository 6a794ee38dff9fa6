// Package all lists the L3 extensions, for the configuration and the daemon.
package all

import (
	"netagent/pkg/l3/ext"
	"netagent/pkg/l3/ext/conntrackhelper"
	"netagent/pkg/l3/ext/fipqos"
	"netagent/pkg/l3/ext/fwaas"
	"netagent/pkg/l3/ext/fwaaslog"
	"netagent/pkg/l3/ext/gatewayqos"
	"netagent/pkg/l3/ext/ndpproxy"
	"netagent/pkg/l3/ext/portforwarding"
	"netagent/pkg/l3/ext/vpnaas"
)

// Settings holds those of each extension that has any.
type Settings struct {
	FWaaS    fwaas.Settings
	FWaaSLog fwaaslog.Settings
	VPNaaS   vpnaas.Settings
}

// Extensions has fip_qos after port_forwarding, because floating IP limits also cover forwarded addresses.
func Extensions(settings Settings) ext.List {
	return ext.List{
		ext.Named("port_forwarding", portforwarding.New),
		ext.Named("conntrack_helper", conntrackhelper.New),
		ext.Named("ndp_proxy", ndpproxy.New),
		ext.Named("fip_qos", fipqos.New),
		ext.Named("gateway_ip_qos", gatewayqos.New),
		ext.Named("fwaas_v2", settings.FWaaS.New),
		ext.Named(fwaaslog.Name, settings.FWaaSLog.New),
		ext.Named("vpnaas", settings.VPNaaS.New),
	}
}

// Names are those that [agent] extensions may hold.
func Names() []string { return Extensions(Settings{}).Names() }
