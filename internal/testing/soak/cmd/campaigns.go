package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/internal/testing/soak"
)

// minSchedules is the minimum number of schedules in all campaigns together.
const minSchedules = 2000

// summary aggregates the reports of the schedules.
type summary struct {
	schedules                         int
	campaigns, results, faults, steps map[string]int
}

func runCampaigns(packages []string) error {
	runsAll := len(packages) == 0
	if runsAll {
		var err error
		if packages, err = listCampaignPackages(); err != nil {
			return err
		}
	}
	cmd := exec.Command("go", append([]string{"test", "-json", "-count=1", "-p=2", "-timeout=4h", "-run=^TestSoak"}, packages...)...)
	cmd.Env, cmd.Stderr = append(cmd.Environ(), "QUORATE_SOAK=all"), os.Stderr
	events, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return err
	}
	t := summary{0, map[string]int{}, map[string]int{}, map[string]int{}, map[string]int{}}
	err = errors.Join(t.read(events), cmd.Wait())
	log.Printf("%d schedules completed\ncampaigns:%s\nresults:%s\nfaults:%s", t.schedules, formatCounts(t.campaigns),
		formatCounts(t.results), formatCounts(t.faults))
	if runsAll {
		return errors.Join(err, t.checkCoverage())
	}
	return err
}

// read consumes the output of go test -json, and prints the output of the tests that fail.
func (t *summary) read(r io.Reader) error {
	output := map[string]string{}
	for events := json.NewDecoder(r); events.More(); {
		var e struct {
			Action, Package, Test, Output string
			Elapsed                       float64
		}
		if err := events.Decode(&e); err != nil {
			return err
		}
		name := path.Join(path.Base(e.Package), e.Test)
		output[name] += e.Output
		switch {
		case e.Action == "build-output":
			log.Print(e.Output)
		case e.Action == "fail":
			log.Print(output[name])
		case e.Action == "pass" && e.Test == "":
			log.Printf("ok %s %.0f s", e.Package, e.Elapsed)
		}
		if _, text, ok := strings.Cut(output[name], soak.ReportPrefix); ok && (e.Action == "pass" || e.Action == "fail") {
			var report soak.Report
			if err := json.NewDecoder(strings.NewReader(text)).Decode(&report); err != nil {
				return err
			}
			t.add(path.Dir(name), report)
		}
	}
	return nil
}

func (t *summary) add(campaign string, r soak.Report) {
	t.schedules++
	t.campaigns[campaign]++
	t.results[string(r.Result)]++
	for _, fault := range r.Faults {
		t.faults[fault]++
	}
	for _, step := range r.Steps {
		t.steps[step]++
	}
}

var exportedStep = regexp.MustCompile(`(?m)^func \((?:\w+ )?\*?([A-Z]\w*)\) Next\(.*State\) \(`)

// checkCoverage fails if fewer than minSchedules schedules ran, or if no schedule had an exported step.
func (t *summary) checkCoverage() error {
	var errs []error
	if t.schedules < minSchedules {
		errs = append(errs, fmt.Errorf("expected at least %d schedules, got %d", minSchedules, t.schedules))
	}
	err := forEachSourceFile(func(file, source string) {
		for _, match := range exportedStep.FindAllStringSubmatch(source, -1) {
			step := filepath.Base(filepath.Dir(file)) + "." + match[1]
			if t.steps[step] == 0 && !strings.HasSuffix(file, "_test.go") && !strings.Contains(file, "internal") {
				errs = append(errs, fmt.Errorf("no schedule has the step %s", step))
			}
		}
	})
	return errors.Join(append(errs, err)...)
}

func listCampaignPackages() ([]string, error) {
	packages := map[string]bool{}
	err := forEachSourceFile(func(file, source string) {
		if strings.Contains(source, "\nfunc TestSoak") {
			packages["./"+filepath.Dir(file)] = true
		}
	})
	return slices.Sorted(maps.Keys(packages)), err
}

func forEachSourceFile(visit func(file, source string)) error {
	return filepath.WalkDir(".", func(file string, _ os.DirEntry, err error) error {
		if err != nil || filepath.Ext(file) != ".go" {
			return err
		}
		source, err := os.ReadFile(file)
		visit(file, string(source))
		return err
	})
}

func formatCounts(counts map[string]int) (text string) {
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		text += fmt.Sprintf("\n%6d %s", counts[name], name)
	}
	return text
}
