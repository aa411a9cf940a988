package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/tensorferry/tensorferry/internal/cli/doctor"
	"github.com/tensorferry/tensorferry/internal/cli/termtext"
	"github.com/tensorferry/tensorferry/internal/config"
)

func doctorCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check the driver, the GPUs, memory and the runtime directory, and make a real copy",
		Args:  cobra.NoArgs,
	}
	flags := config.RegisterOnly(cmd.Flags(), "device", "arena", "segment")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		s, err := loadSettings(flags, nil)
		if err != nil {
			return err
		}
		var findings []doctor.Finding
		problems := 0
		doctor.Run(cmd.Context(), s.Device, s.Arena, s.Segment, func(f doctor.Finding) {
			findings = append(findings, f)
			if f.Level == doctor.Problem {
				problems++
			}
			if !asJSON {
				printFinding(f, termtext.ScreenOf(os.Stdout))
			}
		})
		if cmd.Context().Err() != nil {
			return errors.New("interrupted")
		} else if asJSON {
			err = printJSON(map[string]any{"findings": findings})
		}
		if problems > 0 {
			return fmt.Errorf("found %s", termtext.Count(problems, "problem", "problems"))
		}
		return err
	}
	return cmd
}

var levelStyles = map[doctor.Level]termtext.Style{doctor.OK: termtext.Green, doctor.Warning: termtext.Yellow,
	doctor.Problem: termtext.Red}

func printFinding(f doctor.Finding, screen termtext.Screen) {
	const levelWidth, checkWidth = 9, 11
	head := termtext.Line{levelStyles[f.Level].Of(termtext.Pad(string(f.Level), levelWidth)),
		termtext.Text(termtext.Pad(f.Check, checkWidth))}
	lines := termtext.Hang(head, termtext.Text(f.Detail), screen.Width)
	if f.Fix != "" {
		head = termtext.Line{termtext.Text(termtext.Pad("", levelWidth+checkWidth)), termtext.Bold.Of("fix: ")}
		lines = append(lines, termtext.Hang(head, termtext.Text(f.Fix), screen.Width)...)
	}
	fmt.Print(termtext.Join(lines, screen))
}
