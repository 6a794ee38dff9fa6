# Run these on a quiet machine. ARGS goes to the script: try ARGS=--help.

BENCH := /usr/bin/python3 -B $(CURDIR)/test/bench
BENCH_BOX := LAB_SUITE=trixie LAB_L2=openvswitch LAB_DIR=$(or $(LAB_DIR),/tmp/netagent-lab-bench) $(LAB)

.PHONY: bench bench-report bench-growth

bench: build
	mkdir -p dist
	$(BENCH_BOX) with -- $(BENCH)/compare.py --json dist/bench.json $(ARGS)

bench-report:
	@$(BENCH_BOX) exec $(BENCH)/report.py dist/bench.json --svg docs/performance.svg $(ARGS)

bench-growth: build
	mkdir -p dist
	$(BENCH_BOX) exec $(BENCH)/growth.py --json dist/growth.json $(ARGS)
