#!/usr/bin/env bash
# Runs the experiments of docs/results.md, writing to data/ and runs/ in the working directory. Each part is resumable.
# Usage: run.sh RAW [PART ...], where RAW contains one directory per dataset, named after its format.
set -euo pipefail
script_directory=$(dirname "$0")
raw_directory=$1
small_model=sentence-transformers/all-MiniLM-L6-v2
shift

train_stale_model() { # arguments: dataset, output directory, options of train
  capt-ray train --data "data/$1/phase-0/${split:-train}.parquet" --items "data/$1/items.parquet" --out "$2" "${@:3}"
}

prepare_and_train() { # arguments: format, dataset name, phase count, max length
  capt-ray prepare "$1" "$raw_directory/$1" --phases "$3" --out "data/$2"
  train_stale_model "$2" "runs/$2/base" --model $small_model --max-length "$4"
}

for part in ${@:-reddit redial ablations phases rta pecrs reficr}; do
  case $part in
    reddit | ablations)
      prepare_and_train reddit reddit 5 128
      capt-ray study "$script_directory/$part.yaml"
      ;;
    phases)
      prepare_and_train reddit reddit-9 9 128
      capt-ray study "$script_directory/phases.yaml"
      ;;
    redial)
      capt-ray prepare redial "$raw_directory/redial" --out data/redial
      capt-ray study "$script_directory/redial.yaml"
      ;;
    rta | pecrs | reficr)
      capt-ray prepare redial "$raw_directory/redial" --keep-repeats --out data/redial-repeats
      declare -A recommender_options=([rta]={} [pecrs]='{candidates: 7, reranked: 20}' [reficr]='{negatives: 32, reranked: 2}')
      declare -A splits=([reficr]=val) # its steps are the slowest
      split=${splits[$part]:-} train_stale_model redial-repeats "runs/$part/base" --model distilbert/distilgpt2 --recommender "$part" \
        --recommender-settings "${recommender_options[$part]}" --max-length 48 --epochs 1 --tuned-layers 0.33 --dtype bfloat16
      capt-ray study "$script_directory/recommenders.yaml" model="runs/$part/base" out="runs/studies/$part"
      ;;
    replay-*)
      name=${part#replay-}
      declare -A phase_counts=([redial]=4 [movietweetings]=36 [movielens]=24 [reddit]=6) max_lengths=([reddit]=128)
      declare -A last_phases=([redial]=3) chain_options=([default]="" [full]="--recipe full --memory-rows 0 --min-confidence 0.75")
      capt-ray prepare "$name" "$raw_directory/$name" --phases "${phase_counts[$name]}" --out "data/$part"
      train_stale_model "$part" "runs/$part/base" --model $small_model --max-length "${max_lengths[$name]:-64}" --epochs 1 --tuned-layers 0.33
      for chain in default full; do
        model=runs/$part/base
        for phase in $(seq "${last_phases[$name]:-5}"); do
          capt-ray adapt --model "$model" --data "data/$part/phase-$phase" --out "runs/$part/$chain/phase-$phase" \
            --epochs 1 --tuned-layers 0.33 ${chain_options[$chain]}
          model=runs/$part/$chain/phase-$phase/model
        done
      done
      PYTHONPATH=$script_directory/../.. python -m benchmarks.replay "data/$part" "runs/$part/default" "runs/$part/full"
      ;;
    harmful-*) # after replay-*, whose second update it repeats with a fault
      name=replay-${part#harmful-}
      python "$script_directory/inject_label_noise.py" "data/$name/phase-2" "data/$part" --train 0.9 --val 0.5
      declare -A fault_options=(
        [wrong-labels]="--data data/$part"
        [diverging]="--data data/$name/phase-2 --budget 0.3 --learning-rate 0.1 --item-learning-rate 0.3"
        [no-shift]="--data data/$name/phase-1"
      )
      for fault in "${!fault_options[@]}"; do
        capt-ray adapt --model "runs/$name/default/phase-1/model" --out "runs/$part/$fault" --epochs 1 --tuned-layers 0.33 ${fault_options[$fault]}
      done
      PYTHONPATH=$script_directory/../.. python -m benchmarks.gate "runs/$name"/default/phase-* "runs/$part"/*
      ;;
    conditions-*) # conditions-TASK-CONDITION, where CONDITION may be none
      IFS=- read -r _ task condition <<<"$part"
      declare -A formats=([recommend]=redial [text]=movietweetings) phase_counts=([recommend]=4 [text]=36)
      declare -A metrics=([recommend]=log_rank [text]=loss) phases=([templated]=1,2)
      declare -A epoch_counts=([recommend]=2 [text]=1) # a second epoch overfits the text rows
      name=conditions-$task
      capt-ray prepare "${formats[$task]}" "$raw_directory/${formats[$task]}" --task "$task" --phases "${phase_counts[$task]}" --out "data/$name"
      catalogue=$([ "$task" = text ] || echo "--items data/$name/items.parquet")
      capt-ray train --model EleutherAI/pythia-14m --data "data/$name/phase-0/train.parquet" $catalogue --max-length 32 \
        --epochs "${epoch_counts[$task]}" --out "runs/$name/base"
      capt-ray study "$script_directory/conditions.yaml" model="runs/$name/base" data="data/$name" out="runs/studies/$part" \
        metric="${metrics[$task]}" phases="${phases[$condition]:-1}" condition="${condition/none/null}" \
        epochs="${epoch_counts[$task]}" val_epochs="${epoch_counts[$task]}"
      ;;
    default-*)
      name=${part#default-}
      declare -A phase_counts=([redial]=2 [movietweetings]=24 [movielens]=16 [reddit]=5) max_lengths=([reddit]=128)
      prepare_and_train "$name" "$name" "${phase_counts[$name]}" "${max_lengths[$name]:-64}"
      capt-ray study "$script_directory/default.yaml" model="runs/$name/base" data="data/$name" out="runs/studies/$part"
      ;;
    parts-*) # after default-*, like wrong-* and no-shift
      capt-ray study "$script_directory/parts.yaml" model="runs/${part#*-}/base" data="data/${part#*-}" out="runs/studies/$part"
      ;;
    large) # after replay-movietweetings, whose six phases are the first of these
      capt-ray prepare movietweetings "$raw_directory/movietweetings" --phases 6 --out data/large
      declare -A recipe_options=([memory]="" [default]="" [full]="--memory-rows 0 --epochs 1")
      for recipe in "${!recipe_options[@]}"; do
        time capt-ray adapt --model runs/replay-movietweetings/default/phase-5/model --data data/large/phase-1 \
          --recipe "$recipe" ${recipe_options[$recipe]} --out "runs/large/$recipe"
      done
      ;;
    wrong-train)
      python "$script_directory/inject_label_noise.py" data/redial/phase-1 "data/$part" --train 0.2
      capt-ray study "$script_directory/default.yaml" data="data/$part" phases=0 methods=full,auto out="runs/studies/$part"
      ;;
    wrong-val)
      python "$script_directory/inject_label_noise.py" data/redial/phase-1 "data/$part" --val 0.5
      capt-ray study "$script_directory/default.yaml" data="data/$part" phases=0 methods=auto out="runs/studies/$part"
      ;;
    no-shift)
      capt-ray study "$script_directory/default.yaml" phases=0 methods=auto out="runs/studies/$part"
      ;;
    text)
      capt-ray prepare movietweetings "$raw_directory/movietweetings" --task text --phases 96 --out data/text
      capt-ray train --model distilbert/distilgpt2 --data data/text/phase-0/train.parquet --max-length 64 --epochs 1 --out runs/text/base
      capt-ray study "$script_directory/default.yaml" model=runs/text/base data=data/text out=runs/studies/text
      ;;
    likes-updates)
      capt-ray prepare movietweetings "$raw_directory/movietweetings" --task preference --phases 4 --out "data/$part"
      for layout in tallrec stream; do
        train_stale_model "$part" "runs/$part/$layout" --model EleutherAI/pythia-14m --recommender $layout --epochs 1
        for criterion in capt auto; do
          capt-ray adapt --model "runs/$part/$layout" --data "data/$part/phase-1" --out "runs/$part/$layout-$criterion" \
            --criterion $criterion --epochs 1 --val-epochs 1
        done
      done
      ;;
    demonstrations) # after layouts-movietweetings
      capt-ray study "$script_directory/$part.yaml"
      ;;
    likes-* | layouts-*)
      name=likes-${part#*-}
      if [ "$name" = likes-ml-1m ]; then # CoLLM's train, valid and test files, as Parquet, become three phases
        capt-ray prepare table "$raw_directory/ml-1m-collm/*.parquet" --task preference --least-events 1 --out "data/$name" \
          --columns user_id=uid,item_id=iid,time=timestamp --phases 2002-04-01,2002-09-01
        study_overrides=(phases=1,2)
      else
        study_overrides=()
        capt-ray prepare movietweetings "$raw_directory/movietweetings" --task preference --out "data/$name"
      fi
      capt-ray study "$script_directory/${part%%-*}.yaml" data="data/$name" out="runs/studies/$part" "${study_overrides[@]}"
      ;;
    *)
      echo "unknown part $part" >&2
      exit 2
      ;;
  esac
done
