package config

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"netagent/pkg/dhcp"
	"netagent/pkg/guest"
	"netagent/pkg/l3"
	"netagent/pkg/netutil"
)

func write(t testing.TB, directory, name, text string) string {
	t.Helper()
	path := filepath.Join(directory, name)
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// source writes a file that starts in [DEFAULT].
func source(t testing.TB, role Role, text string) Source {
	t.Helper()
	return Source{Path: write(t, t.TempDir(), string(role)+"test.conf", "[DEFAULT]\n"+text), Role: role}
}

func load(t *testing.T, sources ...Source) *Config {
	t.Helper()
	return Load(Request{Roles: Roles, Sources: sources, DefaultDirectory: t.TempDir()})
}

func accepted(t *testing.T, config *Config) *Config {
	t.Helper()
	if err := config.Err(); err != nil {
		t.Fatal(err)
	}
	return config
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s is %v, want %v", what, got, want)
	}
}

func TestEachRoleHasItsOwnViewInCommandLineOrder(t *testing.T) {
	dropIns := t.TempDir()
	write(t, dropIns, "20.conf", "[agent]\nreport_interval = 2.5")
	write(t, dropIns, "10.conf", "[agent]\nreport_interval = 1")
	write(t, dropIns, "30.conf.disabled", "nonsense")
	config := accepted(t, load(t,
		source(t, DHCP, "host = early"),
		source(t, "", "host = common\ndebug = true"),
		source(t, L3, "host = own\ndebug = false\n[AGENT]\nreport_interval = 9"),
		Source{Path: dropIns, Directory: true},
	))
	equal(t, "l3's host", config.Of(L3).Host, "own")
	equal(t, "dhcp's host", config.Of(DHCP).Host, "common")
	equal(t, "debug", []bool{config.Of(L3).Log.Debug, config.Of(DHCP).Log.Debug}, []bool{false, true})
	equal(t, "report_interval", config.Of(L3).Report.ReportInterval, 2500*time.Millisecond)
}

func TestTheEnvironmentBeatsFilesAndTheFlagBeatsBoth(t *testing.T) {
	request := Request{
		Roles:       []Role{L3},
		Sources:     []Source{source(t, "", "state_path = /file\nhost = file")},
		Environment: []string{"OS_DEFAULT__STATE_PATH=/variable", "OS_OVS__INTEGRATION_BRIDGE=br-$host", "OS_default__host=no", "DEFAULT__HOST=no"},
	}
	settings := accepted(t, Load(request)).Shared()
	equal(t, "ha_confs_path", settings.L3.HA.ConfsPath, "/variable/ha_confs")
	equal(t, "integration_bridge", settings.Interface.Bridge, "br-file")
	request.StatePath = "/a$flag"
	equal(t, "ha_confs_path", accepted(t, Load(request)).Shared().L3.HA.ConfsPath, "/a$flag/ha_confs")
}

func TestDefaultFiles(t *testing.T) {
	usual := t.TempDir()
	request := Request{Roles: Roles, DefaultDirectory: usual}
	if err := Load(request).Err(); err == nil || !strings.Contains(err.Error(), "neutron.conf") {
		t.Errorf("without neutron.conf: %v", err)
	}
	write(t, usual, "neutron.conf", "[DEFAULT]\nhost = common")
	write(t, usual, "l3_agent.ini", "[DEFAULT]\nhost = l3")
	hosts := func() string {
		config := accepted(t, Load(request))
		return config.Of(L3).Host + " " + config.Of(DHCP).Host
	}
	equal(t, "with no file named", hosts(), "l3 common")
	request.Sources = []Source{source(t, L3, "")}
	equal(t, "with l3's file named", hosts(), "common common")
	request.Sources = []Source{source(t, "", "host = named")}
	equal(t, "with a common file named", hosts(), "named named")
	request.Sources = []Source{source(t, "", "")}
	kernel, _ := os.Hostname()
	equal(t, "with a common file that names no host", hosts(), "l3 "+kernel)

	request.Sources, request.Standalone = nil, true
	standalone := accepted(t, Load(request)).Of(DHCP)
	equal(t, "standalone", []string{standalone.Host, standalone.StatePath, string(standalone.DHCP.Driver)},
		[]string{kernel, StandaloneStatePath, "native"})
}

func TestSubstitution(t *testing.T) {
	for written, want := range map[string]string{
		"$host/x":                   "h/x",
		"${host}x":                  "hx",
		"$state_path":               "/var/lib/neutron",
		"${OVS.integration_bridge}": "br-h",
		"$my_ip":                    "192.0.2.1",
		`a$$host \$host`:            "a$host $host",
		"$1 ${ $":                   "$1 ${ $",
	} {
		config := load(t, source(t, "", "metadata_proxy_shared_secret = "+written+
			"\nhost = h\nmy_ip = 192.0.2.1\n[ovs]\nintegration_bridge = br-$host"))
		equal(t, written, accepted(t, config).Of(Metadata).Nova.SharedSecret, want)
	}
}

func TestTypes(t *testing.T) {
	config := accepted(t, load(t, source(t, "", `
interface_driver = neutron.agent.linux.interface.BridgeInterfaceDriver
dhcp_driver = neutron.agent.linux.dhcp.Dnsmasq
agent_mode = DVR_snat
force_metadata = YES
metadata_port =
dhcp_lease_duration = -1
external_ingress_mark = 0x10
ovs_integration_bridge = br-old
dnsmasq_dns_servers = 192.0.2.1 ,
    192.0.2.2#5353,,
[agent]
extensions = FIP_QOS, ndp_proxy`)))
	routing, leases := config.Of(L3), config.Of(DHCP).DHCP
	equal(t, "interface_driver", routing.Interface.Driver, netutil.LinuxBridge)
	equal(t, "integration_bridge", routing.Interface.Bridge, "br-old")
	equal(t, "agent_mode", routing.L3.Mode, l3.DVRSNAT)
	equal(t, "metadata_port", routing.L3.MetadataPort, 9697)
	equal(t, "external_ingress_mark", routing.L3.ExternalIngressMark, 16)
	equal(t, "periodic_garp_interval", routing.L3.AnnounceInterval, 3*time.Minute)
	equal(t, "extensions", routing.Extensions, []string{"fip_qos", "ndp_proxy"})
	equal(t, "dhcp_driver", leases.Driver, dhcp.Dnsmasq)
	equal(t, "force_metadata", leases.ForceMetadata, true)
	equal(t, "dhcp_lease_duration", leases.LeaseDuration, -time.Second)
	equal(t, "dnsmasq_dns_servers", leases.Dnsmasq.DNSServers, []string{"192.0.2.1", "192.0.2.2#5353"})
}

// Distributed DHCP runs on the L3 role's view, and no package has defaults to fall back on.
func TestEveryViewIsComplete(t *testing.T) {
	text := "state_path = /s\nresync_interval = 0\nnum_sync_threads = 9\n[agent]\navailability_zone ="
	for _, standalone := range []bool{false, true} {
		config := accepted(t, Load(Request{Roles: Roles, Sources: []Source{source(t, "", text)}, Standalone: standalone, DefaultDirectory: t.TempDir()}))
		routing := config.Of(L3)
		equal(t, "dhcp_confs", routing.DHCP.ConfDir, "/s/dhcp")
		equal(t, "num_sync_threads", []int{routing.DHCP.Workers, config.Of(DHCP).DHCP.Workers}, []int{4, 9})
		equal(t, "resync_interval", config.Of(DHCP).DHCP.ResyncInterval, 5*time.Second)
		equal(t, "availability_zone", routing.Report.AvailabilityZone, "nova")
		equal(t, "handle_internal_only_routers", routing.L3.HandleInternalOnlyRouters, true)
		equal(t, "keepalived's directory", routing.L3.HA.RunPath, "/run/netagent/ha")
	}
}

func TestConntrackdIsUsedWhereItIsInstalledUnlessTheOperatorDecides(t *testing.T) {
	programs := t.TempDir()
	t.Setenv("PATH", programs)
	enabled := func(value string) bool {
		return accepted(t, load(t, source(t, "", "ha_conntrackd_enabled = "+value))).Of(L3).L3.HA.Conntrackd
	}
	equal(t, "without it", []bool{enabled("auto"), enabled("true")}, []bool{false, true})
	if err := os.Chmod(write(t, programs, "conntrackd", ""), 0o700); err != nil {
		t.Fatal(err)
	}
	equal(t, "with it", []bool{enabled("Auto"), enabled("no")}, []bool{true, false})
}

func TestZeroForOffIsAcceptedWithAWarning(t *testing.T) {
	for _, key := range []string{"heartbeat_timeout_threshold", "rabbit_transient_queues_ttl"} {
		config := accepted(t, load(t, source(t, "", "[oslo_messaging_rabbit]\n"+key+" = 0")))
		if len(config.Diagnostics) != 1 || !strings.Contains(config.Diagnostics[0].String(), key+` = "0": is not honoured`) {
			t.Errorf("%s = 0 gives the diagnostics %v", key, config.Diagnostics)
		}
	}
}

func TestRefusalsNameFileKeyAndCauseAndNoSecret(t *testing.T) {
	var bomb strings.Builder
	for i := range 10 {
		fmt.Fprintf(&bomb, "k%d = %s\n", i+1, strings.Repeat(fmt.Sprintf("${k%d}", i), 20))
	}
	for text, want := range map[string]string{
		"debug = maybe":                          `test.conf:2: [DEFAULT] debug = "maybe": must be true or false`,
		"debug =":                                "must be true or false",
		"metadata_port = 70000":                  "metadata_port = \"70000\": must be a whole number from 1 to 65535",
		"ha_conntrackd_group = 65281":            "from 1 to 65280",
		"[agent]\nreport_interval = nan":         "report_interval = \"nan\": must be a number of seconds",
		"host = h # ours":                        "a comment needs a line of its own",
		"interface_driver = ivs":                 "openvswitch",
		"dhcp_lease_duration = -2":               "positive",
		"dhcp_driver = my.Driver":                "native",
		"dns_domain = a,b":                       "must be a domain name",
		"ipv6_gateway = 2001:db8::1":             "link-local",
		"metrics_address = 9698":                 "address:port",
		"[agent]\nextensions = fip_qos,fwaas_v1": `no extension "fwaas_v1"`,
		"[agent]\nextensions = snat_log":         "no Neutron release has a driver for snat_log",
		"host = $nothing":                        "$nothing names no option",
		"host = $log_dir\nlog_dir = $host":       "refers to itself",
		"host = $k10\nk0 = x\n" + bomb.String():  "grows past",
		"enable_inat_enat = true":                "does not go with agent_mode = legacy",
		"distributed_dhcp = true":                "needs the l3 role, with a DVR agent_mode",
		"min_rtr_adv_interval = 200":             "must not be above",
		"[ovs]\novsdb_connection = ssl:h:6640":   "needs ssl_key_file",

		"metadata_proxy_shared_secret = a$hunter2":                                       "metadata_proxy_shared_secret: a $word in metadata_proxy_shared_secret names no option",
		"metadata_proxy_shared_secret = a$hunter2\nhost = $metadata_proxy_shared_secret": "a $word in",
		"debug = $ha_vrrp_auth_password\nha_vrrp_auth_password = hunter2":                "must be true or false",
		"host = h\n transport_url = rabbit://u:hunter2@h":                                "because that is indented",
		"transport_url = rabbit://u:hunter2@h:port/":                                     "[DEFAULT] transport_url: ",
		"transport_url = rabbit://u:hunter2/x@h/":                                        "[DEFAULT] transport_url: ",
		"transport_url = rabbit://u:x?hunter2@h/":                                        "[DEFAULT] transport_url: ",
		"transport_url = kafka://u:hunter2@h/":                                           "[DEFAULT] transport_url: ",
	} {
		config := load(t, source(t, "", text))
		if err := config.Err(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.60q gives %v, want %q", text, err, want)
		}
		if all := fmt.Sprint(config.Diagnostics); strings.Contains(all, "hunter2") {
			t.Errorf("a secret is shown: %s", all)
		}
	}
}

func TestRolesMustAgreeOnWhatIsOneForTheProcess(t *testing.T) {
	for _, line := range []string{"state_path = /other", "transport_url = rabbit://u:hunter2@h/", "[oslo_messaging_rabbit]\nssl = true"} {
		err := load(t, source(t, DHCP, line)).Err()
		if err == nil || !strings.Contains(err.Error(), "differs between the roles l3 (the default) and dhcp (") ||
			!strings.Contains(err.Error(), "dhcptest.conf:") || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q gives %v", line, err)
		}
	}
	accepted(t, load(t, source(t, DHCP, "state_path = /var/lib/neutron/\n[oslo_messaging_rabbit]\nssl = No")))

	one := source(t, DHCP, "metrics_address = :1")
	equal(t, "metrics_address", accepted(t, load(t, one)).Shared().MetricsAddress, ":1")
	if load(t, one, source(t, L3, "metrics_address = :2")).Err() == nil {
		t.Error("two metrics addresses are accepted")
	}
}

func TestWhatIsNotHonouredIsNamed(t *testing.T) {
	for _, test := range []struct {
		role       Role
		text, want string
		severity   Severity
	}{
		{"", "cleanup_on_shutdown = True", "[DEFAULT] cleanup_on_shutdown: is not honoured", Warning},
		{"", "[agent]\nroot_helper = sudo", "[agent] root_helper: is not honoured", Note},
		{"", "[oslo_messaging_rabbit]\nssl_enforce_fips_mode = 1", "ssl_enforce_fips_mode", Warning},
		{"", "[default]\nhost = h", "did you mean [DEFAULT] host?", Warning},
		{"", "Debug = true", "did you mean [DEFAULT] debug?", Warning},
		{"", "core_plugin = ml2\n host = h", "host below it is indented", Warning},
		{"", "metadata_proxy_shared_secret = hunter2 # new", "a comment needs a line of its own", Warning},
		{L3, "password = hunter2", "[DEFAULT] password: is no option", Warning},
		{L3, "extensions = fwaas_v2", "did you mean [agent] extensions?", Warning},
		{role: "", text: "cleanup_on_shutdown = no\ncore_plugin = ml2\napi_workers = 2\n[database]\nconnection = $x"},
	} {
		config := load(t, source(t, test.role, test.text))
		diagnostics := config.Diagnostics
		if len(config.Notes) > 0 {
			diagnostics = config.Notes
		}
		if test.want == "" && len(diagnostics) == 0 {
			continue
		}
		if len(diagnostics) != 1 || test.want == "" || diagnostics[0].Severity != test.severity ||
			!strings.Contains(diagnostics[0].String(), test.want) || strings.Contains(diagnostics[0].String(), "hunter2") {
			t.Errorf("%q gives %v, want %q", test.text, diagnostics, test.want)
		}
	}
}

func TestDebiansFilesLoadUnchanged(t *testing.T) {
	const shipped = "/usr/share/neutron-common"
	if _, err := os.Stat(shipped); err != nil && os.Getenv("CI") == "" {
		t.Skip("this test needs Debian's neutron-common: run `make test`")
	}
	config := accepted(t, Load(Request{Roles: Roles, DefaultDirectory: shipped}))
	for _, diagnostic := range config.Diagnostics {
		if diagnostic.Severity != Note {
			t.Error(diagnostic)
		}
	}
	equal(t, "enable_isolated_metadata", config.Of(DHCP).DHCP.IsolatedMetadata, true)
}

// largeFiles each have up to the given size, in a shape on which a careless reader does quadratic work.
func largeFiles(size int) map[string]string {
	repeat := func(text string, size int) string { return strings.Repeat(text, size/len(text)) }
	var keys, references strings.Builder
	for i := range min(size/200, maxFileSettings-1) {
		fmt.Fprintf(&keys, "k%d = v\n", i)
	}
	for _, o := range allOptions() {
		fmt.Fprintf(&references, "[%s]\n%s = $big\n", o.section, o.key)
	}
	return map[string]string{
		"continuation lines": "dnsmasq_dns_servers = a,\n" + repeat(" a,\n", size),
		"indented keys":      "log_file = " + repeat("x", size/2) + "\n" + repeat(" host = h\n", size/2),
		"unknown keys":       keys.String(),
		"sections":           repeat("[section]\n", size),
		"long section":       "[" + repeat("s", size/2) + "]\n" + keys.String(),
		"dollar signs":       "host = " + repeat("$$", size),
		"failing reference":  "big = " + repeat("$none ", size) + "\n" + references.String(),
		"long reference":     "big = $" + repeat("x", size) + "\n" + references.String(),
	}
}

// Allocation stands in for time, which a busy machine would spoil.
func TestALargeFileTakesLinearWork(t *testing.T) {
	const size = 900_000
	for shape, text := range largeFiles(size) {
		file := source(t, DHCP, text)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		config := load(t, file)
		runtime.ReadMemStats(&after)
		if allocated := after.TotalAlloc - before.TotalAlloc; allocated > 150*size {
			t.Errorf("%s: allocated %d bytes", shape, allocated)
		}
		if shape == "continuation lines" {
			equal(t, "the servers read", len(accepted(t, config).Of(DHCP).DHCP.Dnsmasq.DNSServers), 1+size/len(" a,\n"))
		}
	}
}

func BenchmarkLoadLarge(b *testing.B) {
	for _, size := range []int{90_000, 900_000} {
		files := largeFiles(size)
		for _, shape := range slices.Sorted(maps.Keys(files)) {
			request := Request{Roles: Roles, Sources: []Source{source(b, DHCP, files[shape])}, DefaultDirectory: b.TempDir()}
			b.Run(fmt.Sprintf("%s/bytes=%d", shape, size), func(b *testing.B) {
				b.ReportAllocs()
				for b.Loop() {
					Load(request)
				}
			})
		}
	}
}

func BenchmarkLoad(b *testing.B) {
	for b.Loop() {
		if err := Load(Request{Roles: Roles, DefaultDirectory: "../../../../etc"}).Err(); err != nil {
			b.Fatal(err)
		}
	}
}

func TestEachProxyTakesItsRolesMetadataTimeouts(t *testing.T) {
	config := accepted(t, load(t, source(t, "", "[metadata_haproxy]\ntimeout_server = 120"), source(t, DHCP, "[metadata_haproxy]\ntimeout_client = 7")))
	want := guest.MetadataTimeouts{Connect: 30 * time.Second, Client: 32 * time.Second, Server: 2 * time.Minute, HTTPRequest: 30 * time.Second}
	equal(t, "l3's", config.Of(L3).L3.MetadataTimeouts, want)
	want.Client = 7 * time.Second
	equal(t, "dhcp's", config.Of(DHCP).DHCP.MetadataTimeouts, want)
}

func TestTheBrokersNameIsCheckedUnlessTheOperatorSaysOtherwise(t *testing.T) {
	for text, verify := range map[string]bool{"": true, "[oslo_messaging_rabbit]\nssl_enforce_hostname_verification = false": false} {
		equal(t, text, accepted(t, load(t, source(t, "", text))).Shared().Broker.TLSVerifyHostname, verify)
	}
}
