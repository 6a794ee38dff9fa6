package config

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// machine returns a root directory with files, given as path and text, that start in [DEFAULT].
func machine(t *testing.T, files map[string]string) string {
	t.Helper()
	root := t.TempDir()
	for path, text := range files {
		if err := os.MkdirAll(filepath.Join(root, filepath.Dir(path)), 0o755); err != nil {
			t.Fatal(err)
		}
		write(t, root, path, "[DEFAULT]\n"+text)
	}
	return root
}

func TestWhatIsReadUnasked(t *testing.T) {
	files := map[string]string{"usr/share/neutron/neutron-dist.conf": "", "etc/neutron-dhcp-agent.conf.d/a.conf": "", "opt/neutron.conf": "",
		"opt/dhcp_agent.ini": "", "opt/last.conf": "", "opt/d/a.conf": ""}
	for name := range strings.FieldsSeq(`neutron.conf l3_agent.ini dhcp_agent.ini neutron-l3-agent.conf neutron.conf.d/a.conf
		neutron-l3-agent.conf.d/a.conf agent.conf.d/a.conf conf.d/common/a.conf conf.d/neutron-l3-agent/a.conf`) {
		files["etc/neutron/"+name] = ""
	}
	root := machine(t, files)
	const defaults, rdo = "neutron.conf.d/a.conf neutron-l3-agent.conf.d/a.conf ", " conf.d/common/a.conf conf.d/neutron-l3-agent/a.conf"
	const dist = "/usr/share/neutron/neutron-dist.conf "
	for _, test := range []struct {
		role  Role
		named []Source
		want  string
	}{
		{L3, nil, defaults + dist + "neutron.conf neutron-l3-agent.conf agent.conf.d/a.conf l3_agent.ini" + rdo},
		{DHCP, nil, "neutron.conf.d/a.conf /etc/neutron-dhcp-agent.conf.d/a.conf " + dist + "neutron.conf dhcp_agent.ini conf.d/common/a.conf"},
		{L3, []Source{{Path: "etc/neutron/neutron.conf"}, {Path: "opt/last.conf"}},
			defaults + "neutron.conf agent.conf.d/a.conf l3_agent.ini" + rdo + " /opt/last.conf"},
		{L3, []Source{{Path: "opt/d", Directory: true}}, dist + "neutron.conf neutron-l3-agent.conf l3_agent.ini /opt/d/a.conf"},
		{DHCP, []Source{{Path: "opt/neutron.conf"}, {Path: "opt/d", Directory: true}}, "/opt/neutron.conf /opt/dhcp_agent.ini /opt/d/a.conf"},
		{DHCP, []Source{{Path: "opt/dhcp_agent.ini"}, {Path: "opt/d", Directory: true}}, "/opt/dhcp_agent.ini /opt/d/a.conf"},
	} {
		request := Request{Roles: Roles, DefaultDirectory: root + DefaultDirectory}
		for _, named := range test.named {
			named.Path = filepath.Join(root, named.Path)
			request.Sources = append(request.Sources, named)
		}
		got := strings.Join(accepted(t, Load(request)).Files[test.role], " ")
		equal(t, fmt.Sprint(test.role, test.named), strings.NewReplacer(request.DefaultDirectory+"/", "", root, "").Replace(got), test.want)
	}
}

func TestAStockAgentsOtherFilesAreFound(t *testing.T) {
	root := machine(t, map[string]string{
		"etc/neutron/neutron.conf":            "host = net1",
		"etc/neutron/l3_agent.ini":            "agent_mode = dvr\n[agent]\nextensions = fip_qos,ndp_proxy",
		"same/a.conf":                         "agent_mode = DVR\n[agent]\nextensions = NDP_proxy, fip_qos",
		"other/a.conf":                        "host = net2\nagent_mode = dvr_snat\nmetadata_port = 1\n[agent]\nextensions = fip_qos,ndp_proxy,fwaas_v2",
		"home/.neutron/neutron.conf.d/a.conf": "metadata_proxy_shared_secret = hunter2",
	})
	ours := accepted(t, Load(Request{Roles: Roles, DefaultDirectory: root + DefaultDirectory}))
	compare := func(role Role, arguments string, environment ...string) (lines []string) {
		differences, err := ours.CompareWithStock(StockRequest{
			Role: role, Arguments: strings.Fields(arguments), Environment: environment, Root: root, WorkingDirectory: "/", Home: "/home", HostName: "kernel",
		})
		if err != nil {
			t.Fatal(err)
		}
		for _, d := range differences {
			lines = append(lines, fmt.Sprint(d.Harmful, " ", d.Theirs.Setting, " ", d.Theirs))
		}
		return lines
	}
	equal(t, "with the same meaning", compare(L3, "--config-dir same"), nil)
	equal(t, "with another directory", compare(L3, "--config-file=/etc/neutron/neutron.conf --config-dir=/other"), []string{
		`true [DEFAULT] host "net2", from /other/a.conf:2`, `true [DEFAULT] agent_mode "dvr_snat", from /other/a.conf:3`,
		`true [agent] extensions "fip_qos,ndp_proxy,fwaas_v2", from /other/a.conf:6`, `false [DEFAULT] metadata_port "1", from /other/a.conf:4`,
	})
	equal(t, "with no host", compare(DHCP, "--config-file /same/a.conf"), []string{`true [DEFAULT] host "kernel", from the default`})
	equal(t, "with a variable", compare(DHCP, "", "OS_DEFAULT__HOST=x"), []string{`true [DEFAULT] host "x", from OS_DEFAULT__HOST`})
	equal(t, "with a secret", compare(Metadata, ""), []string{`true [DEFAULT] metadata_proxy_shared_secret from /home/.neutron/neutron.conf.d/a.conf:2`})
}
