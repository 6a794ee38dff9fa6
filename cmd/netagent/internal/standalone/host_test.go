package standalone

import (
	"fmt"
	"strings"
	"testing"
)

const behindTheHost = `networks:
- {name: public, router:external: true, uplink: eth0}
- {name: private, bridge: vmbr1}
subnets:
- {name: in, network: private, cidr: 10.0.0.0/24}
ports:
- {name: web, network: private}
routers:
- {name: router, interfaces: [{subnet: in}], external_gateway_info: {network: public,
   port_forwardings: [{external_port: 2222, internal_port: 22, internal_port_id: web}]}}
floatingips:
- {name: more, floating_network: public, floating_ip_address: 169.254.32.9,
   port_forwardings: [{external_port_range: "80:81", internal_port: 80, internal_port_id: web}]}
`

func TestTheHostOpensEachForwardingOfAnUplink(t *testing.T) {
	built, fault := build([]byte(behindTheHost), surroundings{include: noFiles})
	if fault != nil {
		t.Fatal(fault)
	}
	gateway := built.wiring[0].Ports[0].Addresses[0]
	want := fmt.Sprintf("{eth0 169.254.32.1/24 [{6 {2222 2222} %s} {6 {80 81} 169.254.32.9}]}", gateway)
	if got := fmt.Sprint(*built.wiring[0].Host.Uplink); got != want || built.wiring[1].Bridge != "vmbr1" {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestWhatTheHostCannotDoIsRefused(t *testing.T) {
	for _, test := range []struct{ old, replacement, want string }{
		{"vmbr1", "a -j ACCEPT", ":3: bridge"},
		{"eth0", "all", ":2: uplink"},
		{"eth0", "eth+", ":2: uplink"},
		{"uplink: eth0", "bridge: vmbr1", "the bridge vmbr1 is that of the network on line 2"},
		{"uplink: eth0", "uplink: eth0, bridge: vmbr0", "not both"},
		{"bridge: vmbr1", "uplink: eth1", "needs `router:external: true`"},
		{"bridge: vmbr1}", "bridge: vmbr1}\n- {name: second, router:external: true, uplink: eth1}", "a subnet of its own"},
		{"subnets:", "subnets:\n- {network: public, cidr: '2001:db8::/64'}", "one subnet, of IPv4"},
		{"subnets:", "subnets:\n- {network: public, cidr: 169.254.32.0/24, gateway_ip: null}", "with a gateway_ip"},
		{"ports:", "ports:\n- {name: thief, network: public, fixed_ips: [{ip_address: 169.254.32.1}]}", "169.254.32.1 is used on line 2"},
		{"{network: public,", "{network: public, enable_snat: false,", "needs enable_snat"},
		{"80:81", "2200:2300", "this port of eth0 is forwarded on line 10 already"},
	} {
		_, fault := build([]byte(strings.Replace(behindTheHost, test.old, test.replacement, 1)), surroundings{include: noFiles})
		if fault == nil || !strings.Contains(fault.Error(), test.want) {
			t.Errorf("with %s: %v, want %q", test.replacement, fault, test.want)
		}
	}
}
