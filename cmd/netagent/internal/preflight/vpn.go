package preflight

import (
	"context"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"

	"netagent/cmd/netagent/internal/config"
	"netagent/pkg/l3"
	"netagent/pkg/l3/ext/vpnaas"
	"netagent/pkg/l3/ext/vpnaas/strongswan"
)

// checkVPN fails only a host that has a VPN: one that has none needs no IPsec.
func checkVPN(ctx context.Context, settings *config.Settings) []Result {
	if settings == nil || !slices.Contains(settings.Extensions, "vpnaas") || settings.L3.Mode != l3.Legacy && settings.L3.Mode != l3.DVRSNAT {
		return nil
	}
	vpn := settings.ExtensionSettings.VPNaaS
	routers, leftovers := vpn.Survey()
	results := []Result{outcome("program", "strongSwan", "VPNs", vpn.Installed())}
	const esp = "ESP"
	results = append(results, checkKernel(ctx, []feature{
		{"policy match and TCPMSS", "VPNs", addRules("iptables", "mangle",
			"FORWARD -m policy --dir out --pol ipsec", "FORWARD -p tcp --tcp-flags SYN,RST SYN -j TCPMSS --set-mss 1300")},
		{esp, "VPNs, unless charon has kernel-libipsec", probeESP},
	})[1:]...) // the first is about namespaces, which have been checked
	for i, result := range results {
		if len(routers) == 0 || result.Subject == esp {
			results[i] = result.optional()
		}
	}
	return append(results, renegotiations(vpn, leftovers)...)
}

func renegotiations(vpn vpnaas.Settings, leftovers []strongswan.Leftover) (results []Result) {
	if vpn.Libreswan {
		results = append(results, Result{
			Warned, "setting", "[vpnagent] vpn_device_driver",
			"netagent runs strongSwan in the place of Libreswan, so each tunnel is negotiated anew once at the switch",
		})
	}
	for _, leftover := range leftovers {
		why := map[string]string{"pluto": "Libreswan runs them", "charon": "its charon has no vici plugin"}[leftover.Program]
		results = append(results, Result{Warned, "stock", fmt.Sprint("router ", leftover.Router), "its tunnels will be negotiated anew, because " + why})
	}
	return results
}

func probeESP(context.Context) error {
	return netlink.XfrmStateAdd(&netlink.XfrmState{
		Src: net.IPv4(192, 0, 2, 1), Dst: net.IPv4(192, 0, 2, 2), Proto: netlink.XFRM_PROTO_ESP, Mode: netlink.XFRM_MODE_TUNNEL, Spi: 256,
		Crypt: &netlink.XfrmStateAlgo{Name: "cbc(aes)", Key: make([]byte, 16)},
	})
}
