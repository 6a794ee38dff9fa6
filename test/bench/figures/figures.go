package figures

// Figure is a row of a table.
type Figure struct {
	Title string
	Unit  string `json:",omitempty"`
	// Rate is set where more is better.
	Rate bool `json:",omitempty"`
	// Gap is set for a time without answers. It is zero only if every request was answered.
	Gap bool `json:",omitempty"`
}

// Of is the same figure for one part of a side.
func (f Figure) Of(part string) Figure {
	f.Title += ", " + part
	return f
}

// The figures that the report selects or compares. A benchmark may record others.
var (
	Memory    = Figure{Title: "Memory at rest (PSS)", Unit: "MiB"}
	Processes = Figure{Title: "Processes at rest"}
	IdleCPU   = Figure{Title: "Idle CPU in a second", Unit: "ms"}

	ColdCPU       = Figure{Title: "Cold start, CPU", Unit: "s"}
	ColdAddresses = Figure{Title: "Cold start, until all addresses are set", Unit: "s"}
	ColdWired     = Figure{Title: "Cold start, until the L2 agent has wired all ports", Unit: "s"}
	ColdMedian    = Figure{Title: "Cold start, until half of the tenants have traffic", Unit: "s"}
	ColdLast      = Figure{Title: "Cold start, until all tenants have traffic", Unit: "s"}

	WarmCPU = Figure{Title: "Warm restart, CPU", Unit: "s"}
	DHCPGap = Figure{Title: "Warm restart, longest gap in DHCP", Unit: "ms", Gap: true}
	PingGap = Figure{Title: "Warm restart, longest gap in forwarding", Unit: "ms", Gap: true}

	NewFloatingIP = Figure{Title: "New floating IP, until it answers", Unit: "ms"}
	NewBigPort    = Figure{Title: "New port on the big network, until its offer", Unit: "ms"}
	NewGuest      = Figure{Title: "New guest's port, until its offer", Unit: "ms"}

	Exchanges         = Figure{Title: "DHCP exchanges per server CPU second", Rate: true}
	SwitchedExchanges = Figure{Title: "DHCP exchanges per CPU second of server and switch", Rate: true}

	LocalNames  = Figure{Title: "Guests' names, 100 at once", Rate: true}
	PacedNames  = Figure{Title: "Guests' names, 2,000 a second", Rate: true}
	CachedNames = Figure{Title: "Cached outside names, 100 at once", Rate: true}
)

// The parts that figures are told for.
const (
	TheAgents = "the agents"
	Server    = "neutron-server"

	OnHost       = "on the host"
	Central      = "broker, or OVN's databases and northd"
	ServerWithDB = "neutron-server and MariaDB"
	InAll        = "in all"
)

// pageRows are the rows that the page shows of the wide tables. Of the others it shows all.
var pageRows = map[Table][]Figure{
	Agents: {
		Memory, Processes, IdleCPU, ColdCPU.Of(TheAgents), ColdAddresses, ColdWired, WarmCPU.Of(TheAgents), WarmCPU.Of(Server),
		DHCPGap, NewFloatingIP, NewBigPort, Exchanges,
	},
	Kea: {Exchanges},
	Stacks: {
		Memory.Of(OnHost), Memory.Of(Central), Memory.Of(ServerWithDB), Memory.Of(InAll),
		IdleCPU.Of(OnHost), IdleCPU.Of(Central), IdleCPU.Of(ServerWithDB), IdleCPU.Of(InAll),
		NewGuest, NewFloatingIP, Exchanges, SwitchedExchanges, DHCPGap, PingGap, ColdMedian, ColdLast, ColdCPU.Of(InAll),
	},
}

const (
	throughL2Agent = "ovn-controller binds a port when it appears, from data that it has already. The L2 agent looks for ports " +
		"in a loop, and asks the server about each, [one at a time](#after-a-reboot)."
	noAgentsCalls = "With OVN the server has no RPC worker, and no agent's reports and calls to serve."
)

// whyOVNWins has the difference in design behind each row that OVN can be expected to win.
var whyOVNWins = map[Figure]string{
	Memory.Of(OnHost):        "The L2 agent and its privileged helpers are Python processes, and the switch has three more ports a tenant.",
	Memory.Of(Central):       "Two ovsdb-servers and northd are small C programs, and RabbitMQ brings Erlang's runtime.",
	Memory.Of(ServerWithDB):  noAgentsCalls,
	Memory.Of(InAll):         "OVN needs neither RabbitMQ nor the L2 agent.",
	IdleCPU.Of(OnHost):       "The L2 agent polls the switch, which has three more ports a tenant. ovn-controller waits for changes.",
	IdleCPU.Of(Central):      "RabbitMQ has timers, heartbeats and the agents' reports to serve. OVN's databases wait for changes.",
	IdleCPU.Of(ServerWithDB): noAgentsCalls,
	IdleCPU.Of(InAll):        "OVN's programs wait for changes, while the L2 agent polls, and agents report through the broker.",
	NewGuest:                 throughL2Agent,
	NewFloatingIP: "The server writes the floating IP into OVN's database. An L3 agent gets only a notice, and must then ask " +
		"the server for the whole router.",
	ColdMedian:        throughL2Agent,
	ColdLast:          throughL2Agent,
	ColdCPU.Of(InAll): "ovn-controller reads the southbound database. netagent and the L2 agent must ask neutron-server for everything.",
}
