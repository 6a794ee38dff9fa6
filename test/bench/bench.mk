# Run these on a quiet machine. ARGS goes to the program: try ARGS=-help.

.PHONY: bench bench-build bench-report bench-growth

bench-build: build
	mkdir -p dist
	$(GO) test -c -tags e2e -o bin/bench ./test/bench

bench: bench-build
	LAB=$(LAB) bin/bench -json dist/bench.json $(ARGS)

bench-growth: bench-build
	LAB=$(LAB) bin/bench -growth -json dist/growth.json $(ARGS)

bench-report:
	@$(GO) run ./test/bench/report -svg docs/performance.svg $(ARGS) $(wildcard dist/bench.json dist/growth.json)
