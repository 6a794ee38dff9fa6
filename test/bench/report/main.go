// Report prints the JSON files of `make bench` and `make bench-growth` as the tables of docs/performance.md.
package main

import (
	"flag"
	"fmt"
	"log"
	"os"

	"netagent/test/bench/figures"
)

func main() {
	all := flag.Bool("all", false, "print every figure, and not only the page's")
	svg := flag.String("svg", "", "write the chart to this `file`")
	flag.Parse()
	log.SetFlags(0)
	if flag.NArg() == 0 {
		log.Fatal("there is no file to print: run make bench or make bench-growth first")
	}
	for _, path := range flag.Args() {
		run, err := figures.Load(path)
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(run.Markdown(*all))
		if chart := run.Chart(); chart != "" && *svg != "" {
			if err := os.WriteFile(*svg, []byte(chart), 0o644); err != nil {
				log.Fatal(err)
			}
		}
	}
}
