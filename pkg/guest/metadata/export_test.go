package metadata

import "netagent/pkg/guest/budget"

const (
	MaxHeaderBytes       = maxHeaderBytes
	MaxBodyBytes         = maxBodyBytes
	ConnectionsPerSource = connectionsPerSource
	WaitingPerSource     = waitingPerSource
)

var (
	ConnectionSizes = connectionSizes
	LookupSizes     = lookupSizes
	ProxyTimeouts   = &proxyTimeouts
)

func (s *Server) Connections() int { return s.connections.Held() }
func (s *Server) Waiting() int     { return s.waiting.Held() }
func (s *Server) Lookups() int     { return s.lookups.Held() }

func (s *Server) SetRates(rates budget.Rates) {
	s.accepts, s.rates = budget.NewRatePool(rates), budget.NewRatePool(rates)
}
