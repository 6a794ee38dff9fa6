package firewall

import (
	"context"
	"crypto/sha256"

	"netagent/pkg/netutil/spec"
)

// LegacyTablesMoved reports whether the tables are not those that were last compared.
func (f *Reconciler) LegacyTablesMoved(ns spec.Namespace) bool {
	record, known := f.record(ns)
	return known && record.legacy && readLegacyFingerprint(ns) != record.compared
}

// Changed reports whether anyone has touched the namespace's rules since its last reconcile. No reconcile may be
// writing to it.
func (f *Reconciler) Changed(ctx context.Context, ns spec.Namespace) bool {
	record, known := f.record(ns)
	if !known {
		return false
	}
	if !record.legacy {
		version, err := readRulesVersion(ns)
		return err != nil || version != record.version
	}
	// What our own write made of the tables cannot be foretold, so each new fingerprint is checked by iptables-save.
	fingerprint := readLegacyFingerprint(ns)
	if fingerprint == 0 || fingerprint != record.compared {
		record.compared = fingerprint
		record.differs = !f.saves(ctx, ns, record.digest)
		f.setRecord(ns, record)
	}
	return record.differs
}

// saves reports whether the rules can be read, and have this digest.
func (f *Reconciler) saves(ctx context.Context, ns spec.Namespace, digest [sha256.Size]byte) bool {
	tools, err := f.tools(ctx)
	if err != nil {
		return false
	}
	snapshot, err := tools.snapshot(ctx, ns)
	return err == nil && snapshot.digest() == digest
}
